shop:
  target: guarded
  outputs:
    guarded:
      type: postgres
      host: 127.0.0.1
      port: "{{ env_var('PORT') | int }}"
      user: agent
      password: "{{ env_var('PASSWORD') }}"
      dbname: "{{ env_var('DATABASE') }}"
      schema: analytics
      threads: 2
