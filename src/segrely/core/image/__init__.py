"""Arrays with their geometry, and the files that hold them."""

import sys

# Left alone, nibabel imports pydicom for header extensions that nothing here reads. That takes a
# fifth of a second, and brings in urllib3, which binds a socket to see whether IPv6 works.
if "pydicom" not in sys.modules:
    sys.modules["pydicom"] = None  # type: ignore[assignment]
    try:
        import nibabel  # noqa: F401
    finally:
        del sys.modules["pydicom"]
