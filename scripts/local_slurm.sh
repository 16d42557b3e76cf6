#!/usr/bin/env bash
# Runs a command with a private single-node Slurm cluster on the loopback interface.
# Usage: scripts/local_slurm.sh COMMAND...
# It needs root, and the Debian packages slurm-wlm and munge. All state is kept in a temporary directory.
set -euo pipefail
state_directory=$(mktemp -d)
chmod 755 "$state_directory"
trap 'kill $(jobs -p) 2>/dev/null; wait; rm -rf "$state_directory"' EXIT

# Binding port 0 finds two free ports.
read -r controller_port node_port < <(python3 -c '
import socket
print(*(server.getsockname()[1] for server in [socket.create_server(("127.0.0.1", 0)) for _ in range(2)]))')

export SLURM_CONF=$state_directory/slurm.conf
cat >"$SLURM_CONF" <<CONF
ClusterName=local
SlurmctldHost=localhost(127.0.0.1)
SlurmctldPort=$controller_port
SlurmdPort=$node_port
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
AuthInfo=socket=$state_directory/munge.socket
SlurmUser=root
StateSaveLocation=$state_directory
SlurmdSpoolDir=$state_directory/spool
SlurmctldPidFile=$state_directory/slurmctld.pid
SlurmdPidFile=$state_directory/slurmd.pid
MailProg=/bin/true
ProctrackType=proctrack/pgid
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
NodeName=localhost NodeAddr=127.0.0.1 CPUs=$(nproc)
PartitionName=all Nodes=ALL Default=YES
CONF

mungekey --keyfile="$state_directory/munge.key"
munged --foreground --key-file="$state_directory/munge.key" --socket="$state_directory/munge.socket" \
  --pid-file="$state_directory/munge.pid" --seed-file="$state_directory/munge.seed" 2>"$state_directory/munged.log" &
for _ in $(seq 50); do [ -S "$state_directory/munge.socket" ] || sleep 0.1; done
slurmctld -D >"$state_directory/slurmctld.log" 2>&1 &
slurmd -D -N localhost >"$state_directory/slurmd.log" 2>&1 &

# Wait up to 30 seconds for the node to accept jobs.
for _ in $(seq 60); do
  if [ "$(sinfo --noheader --format=%t 2>/dev/null)" = idle ]; then
    "$@"
    exit
  fi
  sleep 0.5
done
tail "$state_directory"/*.log >&2
echo "Slurm did not start." >&2
exit 1
