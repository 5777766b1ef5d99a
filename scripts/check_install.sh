#!/usr/bin/env bash
# Install the committed library outside the checkout, from a wheel and from a git URL, and run the demo with each.
# The second run sees the package's folder read-only, which needs Linux's `unshare`.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
export XDG_CACHE_HOME=$work/cache

"${PYTHON:-python3}" -m venv venv
pip=(venv/bin/python -m pip --quiet)
demo=(venv/bin/python -m rulebound --samples 12 --steps 10)

"${pip[@]}" wheel --no-deps --wheel-dir wheels "$root"
"${pip[@]}" install --constraint "$root/constraints.txt" wheels/*.whl
"${demo[@]}"

"${pip[@]}" uninstall --yes rulebound
package=$(venv/bin/python -c 'import sysconfig; print(sysconfig.get_path("purelib"))')/rulebound
rm -rf "$package"
"${pip[@]}" install --no-deps "git+file://$root"
unshare --map-root-user --mount sh -c 'mount --bind -o ro "$0" "$0" && exec "$@"' "$package" "${demo[@]}"
find cache -name '*.nbc' | grep -q .
echo "Both installations work."
