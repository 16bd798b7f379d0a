#!/bin/bash
# Bounded, because the policy may have left a pipe or a huge file there.
text() { [[ -f $1 ]] && timeout 5 head -c 4096 -- "$1"; }

solved() {
    cd /app &&
        [[ $(find site -type f | LC_ALL=C sort) == $'site/bakery.html\nsite/css/main.css\nsite/index.html' ]] &&
        [[ $(text site/index.html) == '<h1>Home</h1>' ]]
}

if solved; then echo 1; else echo 0; fi >/logs/verifier/reward.txt
