#!/bin/sh
# Copies each folder that's named, and keeps the last few copies.
target="${1:-$(dirname "$0")/copies}"

prune() {
    count=$(find "$target" -name '*.tar' | wc -l)
    while [ "$count" -gt "${KEEP:-5}" ]; do
        rm -- "$(ls -t "$target"/*.tar | tail -n 1)"
        count=$((count - 1))
    done
    echo 'pruned (oldest first)'
}

if [ ! -d "$target" ]; then
    mkdir -p "$target"
elif [ ! -w "$target" ]; then
    echo "can't write to '$target'" >&2
    exit 1
fi
for folder in "$@"
do
    case "$folder" in
        /*) name=$(echo "$folder" | tr '/' '-') ;;
        *) name=$folder ;;
    esac
    tar -cf "$target/$name.tar" "$folder"
done
awk '{ print $2 }' "$target/log" | while read -r line; do
    printf '%s\n' "$line"
done < /dev/null
prune
