"""A toy algorithm on the shared base. Importing it registers it, and as a script it is the zoo's train command."""

from pathlib import Path

from sb3_ac_family.checks import Count
from sb3_ac_family.core.policy_gradient import PolicyGradientAlgorithm
from sb3_ac_family.declarations import setting
from sb3_ac_family.maths.arrays import namespace
from sb3_ac_family.zoo import ZooAlgorithm, register_algorithm


class SignPG(PolicyGradientAlgorithm):
    """Ψ = the sign of the advantage."""

    batch_size: Count = setting(default=64, doc="Rows in one step of the critic.")
    n_steps: Count = 256

    def update(self, batch):
        S, A, advantages, G = batch
        self.ascend(S, A, weights=namespace(advantages).sign(advantages))
        self.fit_values(S, G, n_epochs=2, batch_size=self.batch_size)


def suggest(trial):
    trial.suggest_float("learning_rate", 1e-4, 1e-2, log=True)


register_algorithm("sign_pg", ZooAlgorithm(SignPG, suggest), Path(__file__).with_suffix(".yml"))

if __name__ == "__main__":
    from rl_zoo3.train import train

    train()
