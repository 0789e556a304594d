from .analysis import UserStudyResults, analyse
from .building import UserStudy, build

__all__ = ["UserStudy", "UserStudyResults", "analyse", "build"]
