#!/bin/bash
# Bounded, because the policy may have left a pipe or a huge file there.
text() { [[ -f $1 ]] && timeout 5 head -c 4096 -- "$1"; }

solved() {
    cd /app &&
        [[ $(text answer.txt) == 3 ]]
}

if solved; then echo 1; else echo 0; fi >/logs/verifier/reward.txt
