# scripts/package supplies the version, and the tree of files in "tree".
%global debug_package %{nil}
%global __os_install_post %{nil}
%global _build_id_links none

Name: rctun
Version: %{rctun_version}
Release: 1
Summary: IP over RDMA reliable connections
License: MIT OR Apache-2.0
# On Fedora and RHEL the providers are part of libibverbs.
Requires: libibverbs, rdma-core
Requires(post): systemd
Recommends: iproute

%description
rctun carries IPv4 and IPv6 between hosts over InfiniBand, RoCE or iWARP,
through a TUN interface with a 65,520-byte MTU, offloads and several queues.
It runs in user space on a stock kernel, and can encrypt its traffic.

%install
cp -a "%{tree}/." "%{buildroot}"

%post
systemd-sysusers rctun.conf
if [ -d /run/systemd/system ]; then
    modprobe -qa tun rdma_ucm || true
    systemctl daemon-reload
fi

%triggerun -- rctun < 0.2.0
rctun migrate || touch /run/rctun-unmigrated

%posttrans
if [ -e /run/rctun-unmigrated ]; then
    rm /run/rctun-unmigrated
    echo "rctun: the running daemons stay at their version; mend that, run 'rctun migrate', and restart them" >&2
elif [ -d /run/systemd/system ]; then
    systemctl try-restart 'rctun@*.service' 'rctun-metrics@*.service' || true
fi

%preun
if [ "$1" = 0 ]; then
    rm -f /etc/systemd/system/*.wants/rctun@*.service /etc/systemd/system/*.wants/rctun-wait-online@*.service
    rm -f /etc/systemd/system/*.wants/rctun-metrics@*.service
    [ ! -d /run/systemd/system ] || systemctl stop 'rctun@*.service' 'rctun-interface@*.service' 'rctun-metrics@*.service'
    rctun down --all || true
fi

%postun
if [ "$1" = 0 ]; then
    rm -rf /var/lib/rctun
    rmdir /run/rctun 2>/dev/null || true
    [ ! -d /run/systemd/system ] || systemctl daemon-reload
fi

%files
%dir /etc/rctun
/usr/bin/rctun
/usr/lib/systemd/system/rctun@.service
/usr/lib/systemd/system/rctun-interface@.service
/usr/lib/systemd/system/rctun-metrics@.service
/usr/lib/systemd/system/rctun-wait-online@.service
/usr/lib/modules-load.d/rctun.conf
/usr/lib/sysusers.d/rctun.conf
/usr/share/bash-completion/completions/rctun
/usr/share/fish/vendor_completions.d/rctun.fish
/usr/share/zsh/site-functions/_rctun
%doc /usr/share/doc/rctun
%doc /usr/share/man/man5/rctun.toml.5.gz
%doc /usr/share/man/man8/rctun.8.gz
