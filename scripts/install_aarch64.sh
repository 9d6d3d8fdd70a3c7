#!/usr/bin/env bash
# Make FOLDER/python, an aarch64 Python that runs under QEMU, with PYTHON's NumPy and Numba.
#
#     bash scripts/install_aarch64.sh FOLDER PYTHON
#
# It needs apt-get, dpkg-deb and micromamba, and no root. It installs nothing outside FOLDER.
set -euo pipefail

folder=$(realpath --canonicalize-missing "$1")
host_python=$2
version=3.11

unpack_emulator_and_c_library() {
  mkdir -p "$folder/debs"
  (cd "$folder/debs" && apt-get download -qq qemu-user-static libc6-arm64-cross)
  for package in "$folder"/debs/*.deb; do
    dpkg-deb --fsys-tarfile "$package" | tar --extract --directory "$folder" --wildcards '*aarch64*'
  done
  rm -r "$folder/debs"
}

install_python() {
  micromamba create --quiet --yes --prefix "$folder/env" --platform linux-aarch64 \
    --override-channels --channel conda-forge "python=$version"
}

install_libraries() {
  "$host_python" -m pip freeze | grep -iE '^(numpy|numba|llvmlite|filelock)==' >"$folder/pins.txt"
  "$host_python" -m pip install --quiet --upgrade --no-compile --only-binary :all: \
    --python-version "$version" --platform manylinux_2_28_aarch64 --platform manylinux2014_aarch64 \
    --target "$folder/env/lib/python$version/site-packages" --requirement "$folder/pins.txt"
}

# QEMU has no Kunpeng 920. Its Neoverse N1 has the same ARMv8.2, with NEON and without SVE.
write_launcher() {
  cat >"$folder/python" <<LAUNCHER
#!/bin/sh
here=\$(dirname "\$0")
exec "\$here/usr/bin/qemu-aarch64-static" -cpu neoverse-n1 -L "\$here/usr/aarch64-linux-gnu" \\
  "\$here/env/bin/python$version" "\$@"
LAUNCHER
  chmod +x "$folder/python"
}

for tool in apt-get dpkg-deb micromamba; do
  if ! command -v "$tool" >/dev/null; then
    echo "the emulated aarch64 Python needs $tool, which is not on PATH" >&2
    exit 2
  fi
done
unpack_emulator_and_c_library
install_python
install_libraries
write_launcher
