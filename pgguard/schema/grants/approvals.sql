GRANT EXECUTE ON FUNCTION
    pgguard.approval, pgguard.is_approver, pgguard.approvals_waiting,
    pgguard.ask_approval, pgguard.bind_rows, pgguard.request_approval, pgguard.settle_tally,
    pgguard.list_approvals, pgguard.read_approval, pgguard.decide_approval, pgguard.list_approvers,
    pgguard.record_agent_action, pgguard.list_agent_actions
TO PUBLIC;
