apiVersion: v2
name: pgguard
description: A Postgres wire-protocol proxy that holds AI agents to transaction discipline
type: application
version: 0.3.0
appVersion: "0.3.0"
