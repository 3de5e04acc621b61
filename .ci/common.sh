# Functions shared by the scripts in this directory. Each sources it from the repository's root.

work_directory=$PWD/target/ci
mkdir -p "$work_directory"
# Each target is built once, so incremental compilation would only add time.
export CARGO_INCREMENTAL=0

# Reports that a check cannot run. Exits if the user is root, which is assumed to mean CI.
# Otherwise returns 1, so that the caller skips the check.
report_unavailable() {
    echo "cannot run: $*" >&2
    ((EUID != 0)) || exit 1
    return 1
}

# usage: install_packages FILE PACKAGE...
#
# Installs the Debian packages, unless FILE exists or is a command.
install_packages() {
    [[ -e $1 ]] || command -v "$1" >/dev/null && return
    ((EUID == 0)) && apt-get update -qq &&
        DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends "${@:2}" >/dev/null ||
        report_unavailable "install ${*:2}"
}

# usage: add_to_toolchain component|target NAME...     Installs them with rustup, if missing.
add_to_toolchain() {
    rustup --quiet "$1" add "${@:2}" || report_unavailable "rustup $1 add ${*:2}"
}

# usage: enter_copy NAME [CRATE...]
#
# Changes to a copy of the package without the other workspace members, the benchmarks and the
# dev-dependencies that match a CRATE pattern. Cargo would build those again for each target.
enter_copy() {
    local copy=$work_directory/$1 IFS='|'
    mkdir -p "$copy"
    ln -sf "$PWD"/{build.rs,README.md,docs,examples,src,tests} "$copy"
    cp Cargo.lock "$copy"
    awk -v excluded="^(${*:2})[ .]" '
        /^\[/ { table = $0 }
        table == "[[bench]]" || table == "[profile.dev.package]" { next }
        table == "[workspace]" && !/^\[/ { next }
        table ~ /dev-dependencies/ && $0 ~ excluded { next }
        { print }' Cargo.toml >"$copy/Cargo.toml"
    printf '[workspace.lints.cargo]\nunused_workspace_dependencies = "allow"\n' >>"$copy/Cargo.toml"
    cd "$copy"
    export CARGO_TARGET_DIR=$copy/target
}

# usage: optimise_crates CRATE...     Turns optimisation on for these crates in the copy's manifest.
optimise_crates() {
    printf '[profile.dev.package.%s]\nopt-level = 1\ndebug-assertions = false\n' "$@" >>Cargo.toml
}

# Changes to a copy that can test everything except the adapters for hyper and tower.
enter_slim_copy() {
    enter_copy "$1" ctrlc serde_json tower
    # Otherwise the optimised tests reuse slow generic instantiations from unoptimised crates.
    export RUSTC_BOOTSTRAP=1 RUSTFLAGS="${RUSTFLAGS-} -Zshare-generics=no"
    optimise_crates crossbeam-epoch fastrand
}
feature_flags=(--features map)
suites=(--lib --test={contract,heartbeats,map,net,scheduler,time,tokio,wheel})
# Tests that are long and run on one thread. They take minutes under an emulator or ThreadSanitizer.
skip_long=(--skip={model,million,manual::{keys,memory,routing}})

# usage: run_steps [STEP...]     Runs each in a subshell. With none, runs those in `steps`.
run_steps() {
    local known=" ${steps[*]} ${optional_steps[*]-} " step
    for step; do
        [[ $known == *" $step "* ]] || { echo "expected one of${known}but got '$step'" >&2; exit 2; }
    done
    (($#)) || set -- "${steps[@]}"
    for step; do
        echo "== $0 $step, at $SECONDS s"
        ("$step")
    done
    echo "== $0 passed in $SECONDS s"
}
