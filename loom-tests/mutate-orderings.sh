#!/usr/bin/env bash
# Mutation test for the models. Weakens each atomic ordering in the library by one level, one at a
# time, and runs the models that reach it, fastest first, until one fails. If none fails, the
# comment above the ordering must explain why, and name the ordering after the word "loom".
#
#   loom-tests/mutate-orderings.sh [PATTERN]    only the orderings that match, such as shard/ring.rs
#
# RUNNER is a command to run each step under, such as `nice`.
set -euo pipefail
cd "$(dirname "$0")/.."
pattern=${1:-}
read -ra runner <<<"${RUNNER:-env}"

# Runs one of the functions below under RUNNER.
run_step() { "${runner[@]}" bash -euo pipefail -c '"$@"' step "$@" </dev/null; }

# Prints "centiseconds model file:line ordering" for each ordering that each model reaches.
list_orderings() {
    for model in $("$binary" --list | sed 's/: test$//'); do
        output=$(MODELS_LIST_ORDERINGS=1 "$binary" --exact "$model" 2>&1) ||
            { echo "$output" >&2; exit 1; }
        centiseconds=$(sed -n 's/.*finished in \([0-9]*\)\.\([0-9]*\)s.*/\1\2/p' <<<"$output")
        sed -n "s/.*ordering \(src.*\)/$centiseconds $model \1/p" <<<"$output"
    done
}

# Given "file:line ordering weaker", prints the first model that fails, and its panic message.
find_first_failure() {
    for model in $(awk -v at="$1 $2" '$3 " " $4 == at { print $2 }' "$reached"); do
        if ! output=$(MODELS_WEAKEN="$*" "$binary" --exact "$model" 2>&1); then
            echo "caught by $model: $(sed -n '/panicked at/{n;/^$/n;p;q}' <<<"$output")"
            return
        fi
    done
}

list_weaker_orderings() {
    case $1 in
        SeqCst) echo AcqRel ;;
        AcqRel) echo Acquire Release ;;
        *) echo Relaxed ;;
    esac
}

get_comment_above() {
    head -n "${1#*:}" "${1%:*}" |
        awk '/^ *\/\// { text = (open ? text : "") $0; open = 1; next } { open = 0 } END { print text }'
}

binary=$("${runner[@]}" cargo test -p shardwheel-loom --no-run 2>&1 |
    sed -n 's/.*Executable.*(\(.*\))$/\1/p') || { echo "the models do not build" >&2; exit 1; }
reached=$binary.orderings
export binary reached
export -f list_orderings find_first_failure
if [[ ! $reached -nt $binary ]]; then
    run_step list_orderings | sort -n | uniq >"$reached.part"
    mv "$reached.part" "$reached"
fi

failed=0
while read -r site ordering; do
    for weaker in $(list_weaker_orderings "$ordering"); do
        verdict=$(run_step find_first_failure "$site" "$ordering" "$weaker")
        if [[ -z $verdict ]]; then
            verdict=explained
            [[ $(get_comment_above "$site") == *[Ll]oom*$ordering* ]] || { verdict=SURVIVED; failed=1; }
        fi
        echo "$site $ordering -> $weaker: $verdict"
    done
done < <(cut -d' ' -f3,4 "$reached" | sort -uV | grep -E -- "$pattern")

# Some model must reach every ordering, in the files whose atomics come from `sys::sync`.
ordering_in_code='^ *[^/ ].*\b(Acquire|Release|AcqRel|SeqCst)\b'
for file in $(grep -rlzE 'use crate::sys::sync::[^;]*Atomic' src); do
    code=$(sed '/^#\[cfg(test)\]/,$d; s/^use .*//' "$file")
    for line in $(grep -nE "$ordering_in_code" <<<"$code" | cut -d: -f1); do
        grep -q " $file:$line " "$reached" || { echo "$file:$line: NOT REACHED"; failed=1; }
    done
done
exit $failed
