# A cards file, for `--cards` or the chart's `agent.cards`. It is not a Kubernetes object.
version: 1
cards:
  # Offered as cards.gatefold.dev/v80. Whoever holds the node can also flash the card.
  - name: v80
    model: AMD Alveo V80
    match:
      - vendor: 0x10ee
        device: 0x50b4
    # The ami driver lists each card's address with the number of its /dev/ami* node.
    index: driver/devices
    nodes:
      - /dev/ami<index>
    health:
      attribute: dev_state
      values: [READY]

  # A design of your own on AMD's XDMA driver. Each * stands only for the matched card's nodes.
  - name: kintex7
    match:
      - vendor: 0x10ee
        device: 0x7024
    nodes:
      - /dev/xdma*_user
      - /dev/xdma*_h2c_*
      - /dev/xdma*_c2h_*
