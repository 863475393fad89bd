#!/bin/sh
# Installs the last commit as a user would, into a new environment outside the checkout, and runs every command.
#
#     scripts/check_install.sh [REQUIREMENT ...]      # installed first, such as torch==2.13.0
#
# It tries a wheel that is built from the sdist, and then a git URL. PYTHON picks the interpreter.
set -eu
repository=$(git -C "$(dirname "$0")" rev-parse --show-toplevel)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
trap 'exit 130' INT TERM
unset PYTHONPATH PYTHONDONTWRITEBYTECODE
cd "$work"

git clone --quiet "$repository" clone
git -C clone ls-files src/maingrad | sed 's|^src/||' >sources.txt
# The build tools stay apart, or they could hide a dependency that is not declared.
"${PYTHON:-python3}" -m venv tools
tools/bin/pip install --quiet build
tools/bin/python -m build --outdir dist clone >build.log 2>&1 || { cat build.log; exit 1; }
ls dist

"${PYTHON:-python3}" -m venv user
PATH="$work/user/bin:$PATH"
[ $# -eq 0 ] || pip install --quiet --no-compile "$@"

check() {
    echo "== $1"
    pip install --quiet --no-compile "$1"
    pip check
    rm -rf run model
    python - <<'END'
import importlib, pathlib, sys, sysconfig

installed = pathlib.Path(sysconfig.get_path("purelib"))
sources = pathlib.Path("sources.txt").read_text().split()
if missing := [name for name in sources if not (installed / name).is_file()]:
    sys.exit(f"not installed: {missing}")
for name in sources:
    # Triton comes with the CUDA builds of torch, and its kernels are imported only on a GPU.
    if name.endswith(".py") and "triton_" not in name and "__main__" not in name:
        importlib.import_module(name.removesuffix(".py").removesuffix("/__init__").replace("/", "."))
END
    maingrad --version
    maingrad train --nproc 2 --device cpu --precision bf16 --zero 2 --max_steps 3 --save_steps 3 --output_dir run
    maingrad report run
    maingrad verify --nproc 2 --device cpu --tp 2 --steps 1
    maingrad plan --world_size 8 --memory_gb 80 --top 2
    maingrad export run/checkpoint-3 model
    python -c "import transformers as t; t.pipeline('text-generation', 'model', device='cpu')('A', max_new_tokens=2)"
    pip uninstall --quiet --yes maingrad
}

check dist/*.whl
check "git+file://$work/clone"
echo "Both installs work."
