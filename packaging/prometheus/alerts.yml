# Alert rules for the metrics of rctun. Name this file under rule_files in prometheus.yml.
#
# Every node reports on every peer, so the rules about a peer count the nodes that agree, and one
# fault is one alert.
groups:
  - name: rctun
    rules:
      - alert: RctunDaemonDown
        expr: rctun_up == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: The daemon of {{ $labels.interface }} on {{ $labels.instance }} does not answer.
          description: Run `rctun doctor` there.

      - alert: RctunPeerDown
        expr: >
          count by (interface, peer)
            (rctun_peer_up == 0 unless rctun_peer_left == 1 unless rctun_peer_unreachable == 1)
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: '{{ $labels.peer }} is down, as {{ $value }} of the nodes see it.'
          description: Start rctun there. If it is gone for good, run `rctun forget` for it.

      - alert: RctunPeerUnreachable
        expr: count by (interface, peer) (rctun_peer_unreachable == 1)
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: '{{ $labels.peer }} is alive, but {{ $value }} of the nodes cannot connect to it.'
          description: Run `rctun ping` and `rctun doctor` there, and check its RDMA port.

      # A reboot takes less than this.
      - alert: RctunPeerLeft
        expr: count by (interface, peer) (rctun_peer_left == 1)
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: '{{ $labels.peer }} was stopped, and has not come back.'
          description: Start rctun there. If it is gone for good, run `rctun forget` for it.

      # The wait is longer than the range, so that one stray datagram is no alert.
      - alert: RctunWrongKey
        expr: >
          count by (interface) (
            increase(rctun_gossip_refused_total{reason="wrong_key"}[2m]) > 0
            or increase(rctun_refusals_total{reason="wrong_key"}[2m]) > 0)
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: '{{ $value }} of the nodes keep meeting a node with another key.'
          description: '`rctun doctor` names that node. Copy the key file to it, and reload.'

      - alert: RctunPeerOnTcp
        expr: count by (interface, peer) (rctun_peer_fallback == 1)
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: '{{ $value }} of the nodes reach {{ $labels.peer }} over TCP, since RDMA fails.'
          description: Run `rctun doctor` there, and check its RDMA port.
