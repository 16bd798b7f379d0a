#!/bin/bash
grep -rh '^port' conf | cut -d' ' -f3 >answer.txt
