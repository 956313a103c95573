# Build it from the root of the checkout: docker build --file docker/Dockerfile --tag playhead .
FROM python:3.11-slim-bookworm AS build
# The image leaves out embedded ClickHouse, so its packages take about 140 MB. EMBEDDED=1 keeps it, and needs no server.
ARG EMBEDDED=0
WORKDIR /source
COPY pyproject.toml constraints.txt README.md LICENSE ./
COPY playhead playhead
RUN python -m venv /opt/playhead \
    && /opt/playhead/bin/pip install --no-cache-dir --constraint constraints.txt . \
    && if [ "$EMBEDDED" != 1 ]; then /opt/playhead/bin/pip uninstall --yes chdb-core pandas pyarrow numpy; fi \
    && /opt/playhead/bin/pip uninstall --yes setuptools pip

FROM python:3.11-slim-bookworm
RUN useradd --uid 10001 --user-group --no-create-home --home-dir /data playhead \
    && install --directory --owner playhead --group playhead --mode 700 /data
COPY --from=build /opt/playhead /opt/playhead
COPY docker/healthy.py /opt/playhead/
ENV PATH=/opt/playhead/bin:$PATH PLAYHEAD_HOME=/data PYTHONUNBUFFERED=1
USER 10001:10001
WORKDIR /data
VOLUME /data
EXPOSE 7410 7411
HEALTHCHECK --interval=15s --timeout=10s --start-period=30s CMD ["python", "-I", "/opt/playhead/healthy.py"]
ENTRYPOINT ["playhead"]
CMD ["serve", "--host", "0.0.0.0"]
