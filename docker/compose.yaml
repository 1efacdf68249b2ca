# docker compose -f docker/compose.yaml run --rm erl paper/frozenlake --check
name: erl

services:
  erl:
    image: erl
    build:
      context: ..
      dockerfile: docker/Dockerfile
    init: true
    # On SIGTERM the run saves a checkpoint before it stops. Docker's own 10 seconds would cut that short.
    stop_grace_period: 10m
    # NCCL passes tensors between ranks through shared memory, and pins what it sends.
    shm_size: 32gb
    ulimits:
      memlock: -1
      stack: 67108864
      nofile: 65536
    environment:
      HF_HOME: /models
      ERL_CACHE: /workspace/data/cache
      # Passed on only where they are set.
      HF_TOKEN:
      WANDB_API_KEY:
      VLLM_API_KEY:
      ERL_JUDGE_API_KEY:
      ERL_REFLECTOR_API_KEY:
    volumes:
      - ${ERL_MODELS:-models}:/models
      - ${ERL_DATA:-../data}:/workspace/data
      - ${ERL_RUNS:-../runs}:/workspace/runs
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: all
              capabilities: [gpu]

volumes:
  models:
