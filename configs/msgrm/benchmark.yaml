# The Paper workload of docs/performance.md. Its data:
#   jaxsocial prepare synthetic --out DATASET clips=256 frames=128 people=3 objects=5 \
#     box_features=4096 frame_features=2048 labels=16 multi_label=true
model:
  name: msgrm
  width: 512
  layers: 2
  scales: [1, 2, 4]
  query: frame
  gates: one
  lstm_in_head: true
train:
  batch_size: 32
  steps: 200
  learning_rate: 0.001
