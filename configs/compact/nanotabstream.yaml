model: nanotabstream
steps: 40  # a step costs about ten times the other families'
warmup_steps: 5
