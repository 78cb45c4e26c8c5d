from settings import *  # noqa: F403

INSTALLED_APPS = ["stock"]
