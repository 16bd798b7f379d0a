#!/bin/bash
file=start.txt
while grep -q '^Go to' "$file"; do file=$(cut -d' ' -f3 "$file"); done
cp "$file" answer.txt
