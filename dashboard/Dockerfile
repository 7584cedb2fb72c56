# From the repository's root: docker build -f dashboard/Dockerfile -t laggard-dashboard .
FROM python:3.11-slim AS build
WORKDIR /src
COPY LICENSE README.md pyproject.toml requirements.lock ./
COPY src src
ENV PIP_CONSTRAINT=/src/requirements.lock
RUN python3 -m venv --without-pip /opt/laggard \
    && python3 -m pip --python /opt/laggard/bin/python install --no-cache-dir '.[dashboard]'

FROM python:3.11-slim
COPY --from=build /opt/laggard /opt/laggard
ENV PATH=/opt/laggard/bin:$PATH HOME=/tmp LAGGARD_HOST=0.0.0.0
USER 10001:0
EXPOSE 8501
ENTRYPOINT ["laggard"]
CMD ["dashboard"]
