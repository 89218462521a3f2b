#!/usr/bin/env bash
# Runs a compiler, and fails if ptxas serialises wgmma or ignores setmaxnreg. It reports both as mere information.
output=$("$@" 2>&1)
status=$?
[[ -z $output ]] || echo "$output" >&2
[[ $status == 0 && ! $output =~ \(C75[0-9]{2}\) ]]
