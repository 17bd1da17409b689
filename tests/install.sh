#!/usr/bin/env bash
# Installs the project in each way that users do, and runs the README's first example with each
# result, in an empty folder.
#   tests/install.sh                      every way; each compiles the crate anew
#   PROFILE=dev tests/install.sh wheel    only those named, with little optimisation
set -euo pipefail

checkout=$(cd "$(dirname "$0")/.." && pwd)
profile=${PROFILE:-release}
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
# Dependencies are compiled once.
export CARGO_TARGET_DIR=${CARGO_TARGET_DIR:-$checkout/target}

# Each of these starts in an empty folder, and leaves the command in bin/.

cargo_install() {
  cargo install --quiet --locked --profile "$profile" --root . "$@"
}

install_path() {
  cargo_install --path "$checkout"
}

install_git() {
  cargo_install --git "file://$checkout" tflite-quantize
}

install_archive() {
  cargo package --manifest-path "$checkout/Cargo.toml" --allow-dirty --no-verify --target-dir .
  tar -xzf package/*.crate
  cargo_install --path tflite-quantize-*
}

# The wheel is built from the source distribution, which shows that this is complete.
install_wheel() {
  python3 -m venv "$scratch/builder"
  "$scratch/builder/bin/pip" install --quiet --disable-pip-version-check maturin
  "$scratch/builder/bin/maturin" build --sdist --locked --profile "$profile" --out "$PWD/dist" \
    --manifest-path "$checkout/Cargo.toml"
  python3 -m venv .
  bin/pip install --quiet --disable-pip-version-check dist/*.whl
}

try_examples() {
  local bin=$1
  cp "$checkout"/models/digits/{model.tflite,calibration.npz,test.npz} .
  "$bin/quantize" model.tflite -o small.tflite --calibration calibration.npz
  "$bin/quantize" check model.tflite small.tflite --data test.npz --min-sqnr 20 --quiet
  [[ -x $bin/python ]] || return 0
  "$bin/python" - <<'PYTHON'
import pathlib, tflite_quantize

small = tflite_quantize.quantize("model.tflite", calibration="calibration.npz")
assert bytes(small) == pathlib.Path("small.tflite").read_bytes()
PYTHON
}

(($#)) || set -- path git archive wheel
for way; do
  echo "== $way"
  mkdir -p "$scratch/$way"/{root,empty}
  cd "$scratch/$way/root"
  "install_$way"
  cd ../empty
  try_examples "$scratch/$way/root/bin"
  cmp small.tflite "$scratch/$1/empty/small.tflite"
done
echo "== every way gave the same model"
