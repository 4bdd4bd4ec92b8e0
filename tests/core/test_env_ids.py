from sb3_ac_family import NPG


def test_an_id_makes_the_same_env_wherever_it_is_given(tmp_path):
    model = NPG("MlpPolicy", "CartPole-v1")
    model.save(tmp_path / "model")
    assert model.env.render_mode == NPG.load(tmp_path / "model", env="CartPole-v1").env.render_mode == "rgb_array"
    model.set_env("CartPole-v1")
    assert model.env.render_mode == "rgb_array"
