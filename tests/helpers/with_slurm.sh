#!/usr/bin/env bash
# Runs a command beside a one-node Slurm cluster of its own, on loopback, and takes the cluster down afterwards.
# Needs root, and Debian's slurm-wlm and munge. It touches nothing of a Slurm that is already installed.
set -euo pipefail

for program in munged slurmctld slurmd sbatch; do
  command -v $program >/dev/null || { echo "$program was not found; run: apt-get install slurm-wlm munge" >&2; exit 2; }
done
[ "$(id -u)" = 0 ] || { echo "Slurm's node daemon needs root; run this with sudo." >&2; exit 2; }

home=$(mktemp -d)
daemons=()
take_down() {
  scancel --signal=KILL --user=root 2>/dev/null || true
  [ ${#daemons[@]} = 0 ] || kill "${daemons[@]}" 2>/dev/null || true
  wait
  rm -rf "$home"
}
export SLURM_CONF=$home/slurm.conf
chmod 755 "$home"
mkdir "$home/state" "$home/spool"
read -r controller_port node_port < <(python3 -c "
import socket
sockets = [socket.create_server(('127.0.0.1', 0)) for _ in range(2)]
print(*(s.getsockname()[1] for s in sockets))")

cat >"$SLURM_CONF" <<END
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmctldPort=$controller_port
SlurmdPort=$node_port
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser=root
# A requeued job waits for its old credential to expire, by default two minutes.
AuthInfo=socket=$home/munge.socket,cred_expire=10
StateSaveLocation=$home/state
SlurmdSpoolDir=$home/spool
SlurmctldPidFile=$home/slurmctld.pid
SlurmdPidFile=$home/slurmd.pid
SlurmdParameters=config_overrides
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=2,batch_sched_delay=0
MaxArraySize=2
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
NodeName=localhost NodeAddr=127.0.0.1 CPUs=2
PartitionName=main Nodes=localhost Default=YES PriorityTier=1
PartitionName=urgent Nodes=localhost PriorityTier=2
END
trap take_down EXIT

(umask 077 && head -c 128 /dev/urandom >"$home/munge.key")
munged --foreground --force --key-file="$home/munge.key" --socket="$home/munge.socket" \
  --pid-file="$home/munged.pid" --seed-file="$home/munged.seed" >"$home/munged.log" 2>&1 &
daemons+=($!)
for _ in $(seq 50); do [ -S "$home/munge.socket" ] || sleep 0.2; done
slurmctld -D >"$home/slurmctld.log" 2>&1 &
daemons+=($!)
slurmd -D -N localhost >"$home/slurmd.log" 2>&1 &
daemons+=($!)

for _ in $(seq 60); do
  if [ "$(sinfo --noheader --partition=main --format=%T 2>/dev/null)" = idle ]; then
    PLAINRL_TEST_SLURM=1 "$@"
    exit
  fi
  sleep 1
done
tail "$home"/*.log >&2
echo "The test cluster did not start; its logs are above." >&2
exit 1
