_before, _after = [], []
register_optimizer_step_pre_hook = _before.append
register_optimizer_step_post_hook = _after.append


class Optimizer:
    def step(self):
        for hook in _before + _after:
            hook(self, (), {})
