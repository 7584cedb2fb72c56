"""Loaded by each Python of the SGLang test venv. It stands in for GPU and image code that a text model never calls."""

import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

ABSENT = ("sgl_kernel", "torchvision")
FOR_IMAGES = "sglang.srt.multimodal.exact_gpu_image_preprocess"


class Placeholder(type):
    """A class, so that SGLang can use it in annotations and as a base."""

    def __getattr__(cls, name: str) -> "Placeholder":
        if name.startswith("_"):
            raise AttributeError(name)
        return Placeholder(f"{cls.__name__}.{name}", (), {})

    def __call__(cls, *_: object, **__: object) -> "Placeholder":
        if cls.__name__.startswith("torchvision"):  # Image transforms are built on import.
            return cls
        raise NotImplementedError(f"{cls.__name__} is not installed in this test venv")


class Importer:
    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        wanted = name == FOR_IMAGES or (name.split(".")[0] in ABSENT and _importer().startswith("sglang."))
        return ModuleSpec(name, self, is_package=True) if wanted else None

    def create_module(self, _spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        root = Placeholder(module.__name__, (), {})
        module.__getattr__ = lambda name: Placeholder.__getattr__(root, name)


def _importer() -> str:
    """Only SGLang gets placeholders. If transformers found torchvision, it would use it."""
    frame = sys._getframe(2)
    while "importlib" in (name := frame.f_globals.get("__name__", "")):
        frame = frame.f_back
    return name


sys.meta_path.insert(0, Importer())
