#!/bin/bash
cut -d' ' -f2 logins.txt | sort | uniq -c | sort -rn | awk 'NR == 1 { print $2 }' >answer.txt
