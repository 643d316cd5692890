# One internal balancer. It passes TCP through, since replicas must see nodes' certificates.

locals {
  listeners = { api = 443, fleet = 7701 }
}

resource "aws_lb" "replicas" {
  name                             = var.name
  load_balancer_type               = "network"
  internal                         = true
  subnets                          = var.subnet_ids
  security_groups                  = [aws_security_group.group["balancer"].id]
  enable_cross_zone_load_balancing = true
}

resource "aws_lb_target_group" "replicas" {
  for_each = local.listeners

  name     = "${var.name}-${each.key}"
  vpc_id   = var.vpc_id
  protocol = "TCP"
  port     = each.value

  # Not /readyz, which needs a node, while a node needs the balancer to join.
  health_check {
    protocol            = "HTTP"
    port                = "7703"
    path                = "/healthz"
    interval            = 5
    timeout             = 3
    healthy_threshold   = 2
    unhealthy_threshold = 2
  }
}

resource "aws_lb_target_group_attachment" "replicas" {
  for_each = {
    for pair in setproduct(keys(local.listeners), keys(local.replicas)) : join("-", pair) => pair
  }

  target_group_arn = aws_lb_target_group.replicas[each.value[0]].arn
  target_id        = aws_instance.machine[each.value[1]].id
}

resource "aws_lb_listener" "replicas" {
  for_each = local.listeners

  load_balancer_arn = aws_lb.replicas.arn
  protocol          = "TCP"
  port              = each.value

  default_action {
    type             = "forward"
    target_group_arn = aws_lb_target_group.replicas[each.key].arn
  }
}
