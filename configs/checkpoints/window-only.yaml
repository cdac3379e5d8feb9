# The default of 0.1.0, which has no long memory: python train.py config=checkpoints/window-only
model: nanotabstream
mask: sliding
window: 2048
steps: 5000
batch: 4
lr: 5.0e-3
warmup_steps: 30
validate_every: 1000
