#!/bin/bash
grep -vxFf delivered.txt ordered.txt >answer.txt
