#!/bin/bash
awk '$2 == "ERROR"' service.txt | wc -l >answer.txt
