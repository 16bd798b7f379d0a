try:
    from hypothesis import settings
except ModuleNotFoundError:  # Inside a trainer's environment.
    pass
else:
    settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
    settings.load_profile("seeded")

pytest_plugins = ["support.fixtures", "support.no_skips"]
