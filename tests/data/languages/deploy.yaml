# What's deployed, and where.
name: 'The shop''s front end'
ports: [80, 443]
labels: {tier: "web", owner: 'O''Neil (ops)'}
steps:
  - name: Don't start twice
    run: test ! -e "$(pwd)/lock"
    when: hosts['web'] is defined
  - name: Greet
    run: |
      echo 'it''s up'
      curl --fail "http://localhost:${PORT}/"
    retries: 3
limits:
  memory: "512Mi"
  paths: [
    '/srv/shop',
    "/var/log (old)",
  ]
done: true
