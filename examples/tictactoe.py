"""Learn PettingZoo's tic-tac-toe by self-play, and then play against the policy in the terminal.

python examples/tictactoe.py
"""

import pettingzoo

from sb3_ac_family import NPG


def ask(observation):
    """The player's move. PettingZoo numbers the squares column by column."""
    own, other = observation["observation"].reshape(9, 2).T
    marks = ["X" if own[square] else "O" if other[square] else str(square) for square in range(9)]
    print("\n".join(" ".join(marks[row::3]) for row in range(3)))
    while not (answer := input("You are X. Your square: ").strip()).isdigit() or answer not in marks:
        print("Type the number of a free square.")
    return int(answer)


def play(model, human="player_2"):
    game = pettingzoo.make("aec", "classic/tictactoe-v3")
    game.reset()
    for seat in game.agent_iter():
        observation, reward, terminated, truncated, _ = game.last()
        if terminated or truncated:
            if seat == human:
                print({1: "You win.", 0: "A draw.", -1: "You lose."}[reward])
            game.step(None)
        else:
            game.step(ask(observation) if seat == human else int(model.predict(observation, deterministic=True)[0]))


if __name__ == "__main__":
    game = pettingzoo.make("aec", "classic/tictactoe-v3")
    play(NPG("MultiInputPolicy", game, seed=0).learn(300_000, progress_bar=True))
