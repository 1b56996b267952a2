#!/bin/sh
exec "$(dirname "$0")/manual.sh" "$0" "$@"
