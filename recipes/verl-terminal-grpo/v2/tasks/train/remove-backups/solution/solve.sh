#!/bin/bash
find site -name '*.bak' -delete
