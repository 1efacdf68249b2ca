# Build from the top of the checkout: docker build -f docker/Dockerfile -t erl .
FROM vllm/vllm-openai:v0.32.0

# Layered over the image's packages, some of which belong to Ubuntu and cannot be replaced by pip.
RUN python3 -m venv --system-site-packages /opt/erl/venv
ENV PATH=/opt/erl/venv/bin:$PATH

COPY . /opt/erl/source
RUN --mount=type=cache,target=/root/.cache/pip \
    /opt/erl/source/docker/install.sh \
    && rm -rf /var/lib/apt/lists/*

ENV HF_HOME=/models \
    ERL_CACHE=/workspace/data/cache \
    PYTHONUNBUFFERED=1
WORKDIR /workspace

ENTRYPOINT ["erl-train"]
CMD []
