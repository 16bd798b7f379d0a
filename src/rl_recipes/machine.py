from rl_trainer.machine import *  # noqa
import sys, rl_trainer.machine  # noqa

sys.modules[__name__] = rl_trainer.machine
