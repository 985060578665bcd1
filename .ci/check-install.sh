#!/usr/bin/env bash
# Installs the last commit in the three ways that a user would: with `go install` from outside the
# checkout, from a goreleaser archive, and with pip. Each binary then does a verified conversion.
# It needs goreleaser, and Python with venv. With qemu-user and libc6-arm64-cross, it runs the Linux arm64 binary too.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
module=github.com/moeckpt/moeckpt
hash goreleaser python3
work=$(mktemp -d)
trap 'chmod -R u+w "$work" && rm -rf "$work"' EXIT
cd "$work"
git clone --quiet "$root" clone
commit=$(git -C clone rev-parse HEAD)

# try runs a moeckpt, which must know the commit that it was built from.
try() {
	local version
	version=$("$@" --version)
	[[ $version == *"${commit:0:7}"* ]] || { echo "FAILED: $* --version says: $version" >&2 && return 1; }
	rm -rf model out
	"$@" synth model --like tiny --quiet
	"$@" convert model out --to megatron --tp 2 --ep 2 --verify --quiet
	"$@" check out
	echo "ok: $* ($version)"
}

# Git fetches the module from the clone. Its dependencies come from the usual module cache, but
# are unpacked into one of our own, so that this commit does not stay behind there.
git config --file gitconfig "url.file://$work/clone.insteadOf" "https://$module"
go -C clone mod download
GOPROXY="file://$(go env GOMODCACHE)/cache/download,$(go env GOPROXY)" GOMODCACHE=$work/modules \
	GIT_CONFIG_GLOBAL=$work/gitconfig GIT_ALLOW_PROTOCOL=file:https GOPRIVATE=$module GOBIN=$work/installed \
	go install -trimpath "$module/cmd/moeckpt@$commit"
try installed/moeckpt

(cd clone && goreleaser release --snapshot --clean)
for platform in linux_amd64 linux_arm64 darwin_arm64; do
	mkdir "$platform"
	tar -xzf clone/dist/moeckpt_*_"$platform".tar.gz -C "$platform" moeckpt LICENSE docs/clusters.md
	if [ "$platform" = "$(go env GOHOSTOS)_$(go env GOHOSTARCH)" ]; then
		try "$platform/moeckpt"
	elif [ "$platform" = linux_arm64 ] && command -v qemu-aarch64 >/dev/null && [ -d /usr/aarch64-linux-gnu/lib ]; then
		try qemu-aarch64 -L /usr/aarch64-linux-gnu "$platform/moeckpt"
	else
		echo "built, but cannot run here: $platform"
	fi
done

# pip chooses this platform's wheel by its tags.
python3 -m venv venv
venv/bin/pip install --quiet --no-index --find-links clone/dist moeckpt
try venv/bin/moeckpt
