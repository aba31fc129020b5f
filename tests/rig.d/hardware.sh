# shellcheck shell=bash
# What the rig needs of its machine when that has SEV-SNP or TDX.

is_simulated() { [[ ${TCX_PLATFORM:-sim} == sim ]]; }

vendor_names() {
    if [[ $TCX_PLATFORM == snp ]]; then
        echo kdsintf.amd.com
    else
        echo api.trustedservices.intel.com certificates.trustedservices.intel.com
    fi
}

# Outside the rig, which has no route: a socket for each of the vendor's services. The relays end
# with this shell.
relay_to_vendor() {
    local name
    "$TCX_CHECKOUT/scripts/prerequisites" socat >&2
    for name in $(vendor_names); do
        setpriv --pdeathsig KILL socat "UNIX-LISTEN:$RIG/state/$name,fork" "TCP:$name:443" </dev/null &
        disown
    done
}

# Inside the rig: gives each of those its name, so that TLS still ends at the vendor.
reach_vendor() {
    local name number=1
    for name in $(vendor_names); do
        number=$((number + 1))
        echo "127.0.0.$number $name" >>/etc/hosts
        start_daemon "$name" socat "TCP-LISTEN:443,bind=127.0.0.$number,fork" "UNIX:$TCX_RIG_STATE/$name"
    done
}

# share_hardware ROOT
share_hardware() {
    cp -a /dev/kvm "$1/dev/"
    if [[ $TCX_PLATFORM == snp ]]; then
        cp -a /dev/sev "$1/dev/"
    else
        [[ -S /run/tdx-qgs/qgs.socket ]] || die "there is no quote service at /run/tdx-qgs/qgs.socket: see tcx doctor"
        mount --mkdir --bind /run/tdx-qgs "$1/run/tdx-qgs"
    fi
}

# The rig tests tcx, and not whether its machine is patched.
accept_any_firmware() {
    tcx-deploy accept --floor Milan:snp=0 --floor Genoa:snp=0 --floor Turin:snp=0 --tcb-status \
        SWHardeningNeeded,ConfigurationNeeded,ConfigurationAndSWHardeningNeeded,OutOfDate,OutOfDateConfigurationNeeded
}
