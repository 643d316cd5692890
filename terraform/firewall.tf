# Every TCP connection that may be opened. Each end is a security group or a CIDR range.

locals {
  groups = toset(["balancer", "replica", "node", "database"])

  flows = concat(
    [
      { from = "balancer", to = "replica", port = 443 },
      { from = "balancer", to = "replica", port = 7701 },
      { from = "balancer", to = "replica", port = 7703 },
      { from = "node", to = "balancer", port = 7701 },
      { from = "replica", to = "node", port = 7702 },
      { from = "replica", to = "database", port = 5432 },
      # For S3, the OIDC issuer, image registries and apt.
      { from = "replica", to = "0.0.0.0/0", port = 443 },
      { from = "replica", to = "0.0.0.0/0", port = 80 },
    ],
    [for cidr in var.client_cidrs : { from = cidr, to = "balancer", port = 443 }],
    flatten([for cidr in var.admin_cidrs : [
      { from = cidr, to = "replica", port = 22 },
      { from = cidr, to = "node", port = 22 },
    ]]),
    flatten([for cidr in var.monitoring_cidrs : [
      { from = cidr, to = "replica", port = 7703 },
      { from = cidr, to = "node", port = 7704 },
      { from = "replica", to = cidr, port = 4317 },
      { from = "replica", to = cidr, port = 4318 },
    ]]),
  )
  named_flows = { for flow in local.flows : "${flow.from} to ${flow.to}:${flow.port}" => flow }
}

resource "aws_security_group" "group" {
  for_each = local.groups

  name_prefix = "${var.name}-${each.key}-"
  description = "Coppice ${each.key}"
  vpc_id      = var.vpc_id
}

resource "aws_vpc_security_group_ingress_rule" "flow" {
  for_each = { for name, flow in local.named_flows : name => flow if contains(local.groups, flow.to) }

  security_group_id            = aws_security_group.group[each.value.to].id
  description                  = each.key
  ip_protocol                  = "tcp"
  from_port                    = each.value.port
  to_port                      = each.value.port
  referenced_security_group_id = contains(local.groups, each.value.from) ? aws_security_group.group[each.value.from].id : null
  cidr_ipv4                    = contains(local.groups, each.value.from) ? null : each.value.from
}

resource "aws_vpc_security_group_egress_rule" "flow" {
  for_each = { for name, flow in local.named_flows : name => flow if contains(["balancer", "replica"], flow.from) }

  security_group_id            = aws_security_group.group[each.value.from].id
  description                  = each.key
  ip_protocol                  = "tcp"
  from_port                    = each.value.port
  to_port                      = each.value.port
  referenced_security_group_id = contains(local.groups, each.value.to) ? aws_security_group.group[each.value.to].id : null
  cidr_ipv4                    = contains(local.groups, each.value.to) ? null : each.value.to
}

# A grant can name any host and port. The gate decides what a sandbox reaches.
resource "aws_vpc_security_group_egress_rule" "gate" {
  security_group_id = aws_security_group.group["node"].id
  description       = "The gate"
  ip_protocol       = "-1"
  cidr_ipv4         = "0.0.0.0/0"
}
