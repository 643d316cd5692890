# An empty filesystem. Argument: its size. Leaves disk.ext4 in the working directory.
set -eu
mke2fs -q -t ext4 -b 4096 -i 16384 -m 0 -J size=32 -E lazy_itable_init=0,lazy_journal_init=0,root_owner=0:0 disk.ext4 "$1"
debugfs -w -R 'rmdir lost+found' disk.ext4
