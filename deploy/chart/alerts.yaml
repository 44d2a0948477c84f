# A Prometheus rule file. It expects the labels `pod` and `node`, which the chart's PodMonitor adds.
groups:
  - name: gatefold
    rules:
      - alert: GatefoldWebhookDown
        expr: absent(gatefold_webhook_mappings)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No webhook is running, so FPGA pods cannot be created.
      - alert: GatefoldHasNoLeader
        expr: absent(gatefold_controller_leader == 1)
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: No controller leads, so statuses are not updated.
      - alert: GatefoldControllerUnreachable
        expr: gatefold_controller_connected == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.pod }} reaches no controller, and works from an old table."
      - alert: GatefoldCertificatesNotRenewed
        expr: increase(gatefold_controller_certificate_errors_total[5m]) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.pod }} cannot keep the certificates current. Its log says why."
      - alert: GatefoldReconcilesFailing
        expr: increase(gatefold_controller_reconciles_total{outcome="error"}[5m]) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.pod }} cannot write some statuses. Its log says why."
      - alert: GatefoldCardUnhealthy
        expr: gatefold_card_healthy == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Card {{ $labels.card }} of {{ $labels.node }} is unhealthy: {{ $labels.reason }}."
      - alert: GatefoldBitstreamMissing
        expr: gatefold_agent_missing_bitstreams > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.node }} lacks {{ $value }} bitstreams that pods may ask it to load."
