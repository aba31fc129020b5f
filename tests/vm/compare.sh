# shellcheck shell=bash
# shellcheck disable=SC2016 # The container's shell expands what is in single quotes.
# shellcheck disable=SC2317 # `compare` ends the case, and runs the rest of it anew for each mode.
# The table of docs/comparison.md: the same commands under runc and under tcx.
source "$TCX_CHECKOUT/tests/vm/lib/compare.sh"

IDLE='while :; do sleep 0.1; done'

# rows HEADING: the rows of the table under it, with their cells between tabs.
rows() { sed -n "/^## $1/,/^## /p" "$COMPARISON" | grep '^| ' | tail -n +3 | sed 's/^| //; s/ |$//; s/ | /\t/g'; }

test_the_table_names_every_case() {
    diff -u <(rows "The same" | cut -f 2 | tr -d '`') \
        <(grep -B 1 '^    compare ' "$VM_TESTS/compare.sh" | sed -n 's/^test_\(.*\)() {$/\1/p')
}

# Docker takes each of these, or has the reason not to in this rig; tcx must give the table's.
test_refusals() {
    local options reason count=0
    docker run -d --name other --ipc shareable busybox sleep 600
    while IFS=$'\t' read -r options reason; do
        read -ra options <<<"${options//\`/}"
        refused "${reason#?}" run "${options[@]}" busybox true </dev/null
        count=$((count + 1))
    done < <(rows Refused)
    ((count > 10)) || fail "the table has only $count refusals"
}

test_process() {
    compare "uid=33" "Read-only file system" 192.0.2.8 192.0.2.9 "from stdin" "status 7"
    local options=(--env 'A=b c' --user 33:100 --group-add 7 --workdir /new/place --cap-drop chown --cap-add net_admin
        --read-only --volume /scratch --interactive)
    grant "${options[@]/--interactive/--stdin}" --no-new-privileges
    # /dev/core depends on the runtime and the kernel.
    status container run --rm "${options[@]}" --security-opt no-new-privileges --hostname chosen \
        --add-host other:192.0.2.9 --dns 192.0.2.8 -- sh -c 'exec 2>&1; env | sort; id; pwd; hostname; umask
        grep -E "^(Cap|NoNew)" /proc/self/status; grep other /etc/hosts; grep nameserver /etc/resolv.conf
        touch /tmp/file; ls /dev | grep -vx core; echo $$; cat; exit 7' <<<"from stdin"
}

test_tuning() {
    compare "/a/b 700 5:6" docker-init 4321 example.org
    local options=(--read-only --tmpfs /a:size=1m --tmpfs '/a/b:exec,size=2m,mode=700,uid=5,gid=6' --shm-size 128m
        --tmpfs '/tmp:size=3m,ro' --ulimit nofile=100:200 --ulimit core=0 --init --sysctl net.core.somaxconn=4321
        --sysctl kernel.msgmax=9999)
    grant "${options[@]}" --sysctl kernel.domainname=example.org
    container run --rm "${options[@]}" --domainname example.org -- sh -c 'for d in /a /a/b /tmp /dev/shm; do stat -c "%n %a %u:%g" $d
        stat -f -c "%T %b" $d; cp /bin/true $d && $d/true; echo $?; done 2>&1; ulimit -Sn; ulimit -Hn; ulimit -Hc
        cd /proc; cat 1/comm sys/net/core/somaxconn sys/kernel/msgmax sys/kernel/domainname'
}

test_seccomp() {
    compare "Operation not permitted" "Seccomp:"
    echo '{"defaultAction": "SCMP_ACT_ALLOW", "syscalls": [{"names": ["mkdir", "mkdirat"], "action": "SCMP_ACT_ERRNO"}]}' >profile
    container run --rm --security-opt seccomp=profile -- sh -c 'mkdir /made 2>&1; grep Seccomp: /proc/self/status'
}

test_exec() {
    compare "status 7" uid=33 A=second /dev/pts/0 "status 137" parent "status 126"
    local number clients=() show='id; pwd; env | sort; grep -E "^(Cap|NoNew|Seccomp:)" /proc/self/status; cat /proc/1/comm'
    app --hostname same --user 33:100 --workdir /tmp --env A=first -- sleep 600
    status docker exec app sh -c 'echo out; echo err >&2; exit 7' 2>err
    cat err
    docker exec app sh -c "$show"
    docker exec --user root --env A=second --workdir / app sh -c "$show"
    seq 400000 | docker exec --interactive app cat | cmp - <(seq 400000)
    docker exec --tty app sh -c 'tty; echo $TERM'
    status docker exec app sh -c 'kill -KILL $$'
    # It ends, although its child holds its output.
    docker exec app sh -c 'sleep 500 & echo parent'
    status docker exec app /etc/passwd | tail -n 1
    status docker exec app absent 2>&1 | grep -o "executable file not found"

    for number in {1..8}; do
        timeout 120 docker exec app sh -c "touch started$number; sleep 600" &
        clients+=($!)
        eventually docker exec app test -e "started$number"
    done
    docker kill app
    for number in "${clients[@]}"; do exits 137 wait "$number"; done
}

test_terminal() {
    compare "33 111" "got typed" "status 4"
    grant --stdin --tty
    app --interactive --tty -- sh -c 'stty -echo; until [ "$(stty size 2>&1)" = "33 111" ]; do sleep 0.1; done; stty size
        read -r line; echo "got $line"; exit 4'
    docker logs --follow app >followed &
    { eventually grep -qs 111 followed && echo typed; } |
        socat -t 60 - SYSTEM:'stty rows 33 cols 111; docker attach app || true',pty,setsid,ctty,shut-none >attached
    wait $!
    grep got attached
    cat followed
    echo "status $(docker wait app)"
}

test_attach() {
    compare "got one" "got two" "status 5"
    app --interactive -- sh -c 'while read -r line; do echo "got $line"; [ "$line" != two ] || exit 5; done'
    mkfifo typed
    exec 3<>typed
    docker attach --sig-proxy=false app <typed >first &
    echo one >&3
    eventually grep one first
    kill $!
    wait $! || true
    echo two >&3
    status docker attach app <typed
}

test_signals() {
    compare "got HUP" "got TERM" exitCode=137 "took its grace"
    local began=$EPOCHSECONDS stopping
    grant --signal HUP
    app -- sh -c "trap 'echo got HUP' HUP; trap 'echo got TERM' TERM; echo ready; $IDLE"
    eventually logged app ready
    docker kill --signal HUP app
    eventually logged app "got HUP"
    stopping=$EPOCHSECONDS
    docker stop --time 5 app
    ((EPOCHSECONDS - stopping < 5)) || echo "took its grace"
    docker wait app
    docker logs app
    docker events --since "$began" --until $((EPOCHSECONDS + 1)) --filter "container=$(docker ps -aq)" | grep -o 'exitCode=[0-9]*'
}

has_more_lines_than() { (($(docker logs app | wc -l) > $1)); }

test_pause() {
    compare paused "0 more" 137
    local before
    app -- sh -c 'while :; do echo tick; sleep 0.05; done'
    eventually logged app tick
    docker pause app
    state Status
    # What was on its way arrives.
    sleep 3
    before=$(docker logs app | wc -l)
    sleep 1
    echo "$(($(docker logs app | wc -l) - before)) more"
    docker unpause app
    eventually has_more_lines_than "$before"
    docker pause app
    docker kill app
    docker wait app
}

test_health() {
    compare "status 0"
    grant --exec 'test ! -e /sick' --exec '["touch", "/sick"]'
    app --health-cmd 'test ! -e /sick' --health-interval 1s --health-timeout 60s --health-retries 1 -- sleep 600
    eventually has_state Health.Status healthy
    status docker exec app touch /sick
    eventually has_state Health.Status unhealthy
}

test_restart() {
    compare "run 3" "in a volume 3" "restarts: 1" "gone: 1"
    grant --volume /volume
    app --restart on-failure --volume /volume -- sh -c 'echo >>/runs; echo >>/volume/runs; run=$(wc -l </runs)
        test -e /bin/ls; echo "gone: $?"; stat -c %a /; rm -f /bin/ls; chmod 750 /
        echo "run $run, in a volume $(wc -l </volume/runs)"; [ $run != 1 ] || exit 1
        trap exit TERM; echo "ready $run"; '"$IDLE"
    eventually logged app "ready 2"
    docker inspect --format 'restarts: {{.RestartCount}}' app
    docker stop --time 60 app
    docker start app
    eventually logged app "ready 3"
    docker logs app
}

test_limits() {
    compare 100663296 "150000 100000" "/ 96MiB" "/ 64MiB" "50000 100000" "can't fork"
    # A host may have either version of cgroups.
    local show='cd /sys/fs/cgroup; cat memory.max pids.max cpu.max 2>/dev/null ||
        { cat memory/memory.limit_in_bytes pids/pids.max; echo $(cat cpu/cpu.cfs_quota_us cpu/cpu.cfs_period_us); }'
    stats() { docker stats --no-stream --format '{{.MemUsage}}, {{.PIDs}} process' app | grep -oE 'B / .*'; }
    app --memory 96m --memory-swap 96m --cpus 1.5 --pids-limit 40 -- sleep 600
    inside "$show"
    stats
    curl --fail --silent --unix-socket /run/docker.sock 'http://docker/containers/app/stats?stream=0&one-shot=1' |
        jq --exit-status '.cpu_stats.cpu_usage.total_usage > 0 and .memory_stats.usage > 0'
    docker update --memory 64m --cpus 0.5 --pids-limit 12 app
    inside "$show"
    stats
    inside 'for i in $(seq 20); do sleep 600 >/dev/null 2>&1 & done' | grep -o "can't fork"
}

test_out_of_memory() {
    compare "child 137" "OOMKilled: true" "still here" $'137\n'
    grant --signal HUP
    app --memory 64m --memory-swap 64m -- sh -c "trap 'echo still here; exec extra eat 200' HUP; extra eat 20
        echo small \$?; { extra eat 200; } 2>/dev/null; echo child \$?; $IDLE"
    eventually logged app child
    eventually has_state OOMKilled true
    docker kill --signal HUP app
    docker wait app
    docker logs app 2>/dev/null
    echo "OOMKilled: $(state OOMKilled)"
}

udp_echoes() { [[ $(socat -t 1 - UDP:127.0.0.1:8053 <<<datagram 2>&1) == datagram ]]; }

test_ports() {
    compare page
    app --publish 127.0.0.1:8080:80 --publish 127.0.0.1:8053:53/udp -- sh -c 'echo page >index.html; httpd; extra echo 53'
    eventually curl --fail --silent --max-time 5 http://127.0.0.1:8080/
    eventually udp_echoes
}

# serve NAME DOCKER-RUN-ARG...: a container under runc that answers with its name.
serve() { docker run -d --name "$@" busybox sh -c "echo $1 >index.html; httpd -f" >/dev/null; }

test_names() {
    compare neighbour "Address: 192.0.2.77" "nameserver 127.0.0.11" "from app" "over TCP"
    docker network create --subnet 10.71.0.0/24 front >/dev/null
    serve neighbour --network front --network-alias alias
    python3 -B "$VM_TESTS/fixtures/dns.py" 10.71.0.1 &
    # A query for "alias", as DNS frames it on TCP, and the length of its answer.
    app --network front --dns 10.71.0.1 -- sh -c 'exec 2>&1; grep nameserver /etc/resolv.conf
        until wget -qO- http://neighbour 2>/dev/null; do :; done; wget -qO- http://alias; nslookup -type=a outside.example.
        query="\0\27xx\1\0\0\1\0\0\0\0\0\0\5alias\0\0\1\0\1"
        nc 127.0.0.11 53 -e sh -c "printf \"$query\"; head -c 2 | xxd -p >/length"; echo "$(cat /length) over TCP"
        echo from app >index.html; httpd; echo ready; sleep 600'
    trap 'kill $!; clear_containers' EXIT
    eventually logged app ready
    docker logs app
    docker exec neighbour wget -qO- http://app
}

test_networks() {
    compare "eth1 1400" fd00:71::2/64 $'six\nstatus 0' $'late\nstatus 0' "bad address" "via 10.73.0.1"
    local show='for i in /sys/class/net/eth*; do echo ${i##*/} $(cat $i/mtu); done
        ip address | grep -o "inet.* scope global"; ip route | sort; ip -6 route | grep -o "default via [^ ]*"; grep -c same /etc/hosts'
    docker network create --subnet 10.72.0.0/24 net1 >/dev/null
    docker network create --subnet 10.73.0.0/24 --ipv6 --subnet fd00:71::/64 --opt com.docker.network.driver.mtu=1400 net2 >/dev/null
    docker network create --subnet 10.74.0.0/24 --opt com.docker.network.driver.mtu=9000 net3 >/dev/null
    serve four --network net1 --ip 10.72.0.9
    serve six --network net2 --ip 10.73.0.9 --ip6 fd00:71::9
    serve late --network net3 --ip 10.74.0.9
    app --hostname same --network net1 -- sleep 600
    docker network connect net2 app
    inside "$show"
    inside 'wget -qO- http://four && wget -qO- "http://[fd00:71::9]"'
    inside 'wget -qO- http://late'
    docker network connect net3 app
    inside 'ping -c 1 -s 8900 late >/dev/null && wget -qO- http://late'
    docker network disconnect net1 app
    inside "$show"
    inside 'wget -qO- http://six; wget -qO- http://four'
    # On both from its start, where Docker names the interfaces in any order.
    docker kill app
    docker start app
    inside 'wget -qO- http://six && wget -qO- http://late'
}

test_no_network() {
    compare lo "Network is unreachable"
    container run --rm --network none -- sh -c 'ls /sys/class/net; ping -c 1 127.0.0.1 >/dev/null; ping -c 1 192.0.2.1 2>&1 | tail -n 1'
}

test_bind_mounts() {
    compare "Read-only file system" "host's second" $'guest 1\nhost\nguest 2' mapped "made 640 33:100"
    mkdir both fixed
    echo "host's first" | tee both/in fixed/in file fixed-file >/dev/null
    grant --share /both:rw --share /fixed --share /file:rw --share /fixed-file --signal HUP
    app --volume "$PWD/both:/both" --volume "$PWD/fixed:/fixed:ro" --volume "$PWD/file:/file" \
        --mount "type=bind,source=$PWD/fixed-file,target=/fixed-file,readonly" -- sh -c 'exec 2>&1 3>>/both/log
        show() { cat /both/in /fixed/in /file /fixed-file; ls /both; }
        trap "show; echo guest 2 >&3; echo guest >/file; exit" HUP
        show; touch /fixed/new; echo >/fixed-file; echo guest 1 >&3; extra map /both/map
        touch /both/made; chown 33:100 /both/made; chmod 640 /both/made; echo ready; '"$IDLE"
    eventually logged app ready
    echo "host's second" | tee both/in both/new fixed/in file fixed-file >/dev/null
    echo host >>both/log
    docker kill --signal HUP app
    docker wait app
    docker logs app
    cat both/log both/map file
    stat -c '%n %a %u:%g' both/made
}

test_volumes() {
    compare "tree/b/link" $'locked\nbusy' "Permission denied" "/etc/passwd" "33:33"
    app --volume data:/data --volume seeded:/etc -- sleep 600
    inside 'cd /data; mkdir -p tree/a; seq 300000 >tree/a/big; ln tree/a/big tree/hard; ln -s big tree/a/link; mkfifo tree/fifo
        mv tree/a tree/b; cp /bin/busybox echo; ./echo runs; touch -t 200102030405.06 tree/hard; exec 3<echo; rm echo; wc -c <&3
        tar c tree | tar x -C /tmp; diff tree/b/link /tmp/tree/hard; mkdir -m 1777 open; md5sum tree/hard; ls /etc/passwd'
    status docker exec --user 33:33 app sh -c 'touch /data/open/mine /data/other 2>&1'
    docker run --rm --volume data:/data busybox sh -c 'cd /data; find . | sort | xargs stat -c "%n %F %a %u:%g"; stat -c %h,%y tree/hard'
    mkfifo input
    exec 3<>input
    docker exec --interactive app extra lock /data/lock <input >held 3>&- &
    eventually grep locked held
    container run --rm --volume data:/data -- extra lock /data/lock
}

test_copies() {
    compare "/tmp/dir/sub/big" "status 1" "sleep 600"
    local tool=tcx
    [[ $MODE != runc ]] || tool=docker
    mkdir -p dir/sub out
    seq 500000 >dir/sub/big
    ln -s /etc/passwd dir/link
    app -- sleep 600
    "$tool" cp dir app:/tmp >/dev/null
    "$tool" cp dir/sub/big app:tmp/renamed >/dev/null
    tar -c -C dir sub | "$tool" cp - app:/tmp >/dev/null
    "$tool" cp app:/tmp - | tar -t | sed 's|^|/|; s|/$||' | sort
    "$tool" cp app:/tmp/dir/. out >/dev/null
    diff -r --no-dereference dir out
    status "$tool" cp app:/absent out 2>/dev/null
    status "$tool" cp absent app:/tmp 2>/dev/null
    status "$tool" cp dir app:/etc/passwd 2>/dev/null
    "$tool" top app | grep -o 'sleep 600'
}

test_differences() {
    docker run -d --name app --runtime tcx --memory 64m busybox sh -c 'touch /written; echo ready; sleep 600'
    eventually logged app ready
    assert_lacks "$(docker diff app)" written
    refused "Could not find" docker cp app:/written .
    assert_lacks "$(docker top app)" sleep
    refused "No such file" docker run --rm "$(docker commit app)" ls /written
    refused "a running VM cannot grow" docker update --memory 1g --memory-swap 2g app
    refused "a running VM cannot grow" docker update --cpus 2 app
    assert_contains "$(! docker exec --privileged app true 2>&1)" "leave out --privileged"
    assert_eq 1 "$(docker exec app nproc)"
    assert_contains "$(docker exec app uname -r)" -tcx
}
