variable "name" {
  description = "Starts the name of every resource."
  type        = string
  default     = "coppice"

  validation {
    condition     = can(regex("^[a-z](-?[a-z0-9])*$", var.name)) && length(var.name) <= 24
    error_message = "Use up to 24 lower-case letters, digits and single hyphens, with a letter first."
  }
}

variable "region" {
  description = "The AWS region."
  type        = string
}

variable "vpc_id" {
  description = "The VPC that holds the subnets."
  type        = string
}

variable "subnet_ids" {
  description = "Private subnets that can reach the internet, one for each availability zone."
  type        = list(string)

  validation {
    condition     = length(distinct(var.subnet_ids)) >= 2
    error_message = "The database needs subnets in at least two availability zones."
  }
}

variable "client_cidrs" {
  description = "Who may reach the API and sandboxes' ports."
  type        = set(string)
}

variable "admin_cidrs" {
  description = "Who may reach SSH, as Ansible must."
  type        = set(string)

  validation {
    condition     = alltrue([for cidr in var.admin_cidrs : can(cidrnetmask(cidr)) && !endswith(cidr, "/0")])
    error_message = "Give IPv4 ranges such as 10.0.0.0/24, and not the whole internet."
  }
}

variable "monitoring_cidrs" {
  description = "Who may scrape metrics, and receive OTLP on ports 4317 and 4318."
  type        = set(string)
  default     = []

  validation {
    condition     = alltrue([for cidr in var.monitoring_cidrs : can(cidrnetmask(cidr)) && !endswith(cidr, "/0")])
    error_message = "Metrics take no key. Give IPv4 ranges such as 10.0.0.0/24, and not the whole internet."
  }
}

variable "key_name" {
  description = "The EC2 key pair for the user `admin`."
  type        = string
}

variable "replicas" {
  description = "How many replicas of the control plane to run."
  type        = number
  default     = 2
}

variable "replica_type" {
  description = "The replicas' x86-64 instance type."
  type        = string
  default     = "m7i.large"
}

variable "nodes" {
  description = "Each node by name, with an index into subnet_ids. Drain and remove a node before taking it out."
  type        = map(object({ subnet = optional(number, 0) }))
  default     = { "1" = { subnet = 0 }, "2" = { subnet = 1 } }

  validation {
    condition     = alltrue([for node in var.nodes : contains(range(length(var.subnet_ids)), node.subnet)])
    error_message = "A node's subnet is an index into subnet_ids, from 0."
  }
}

variable "node_type" {
  description = "One type for all nodes, since a snapshot resumes only on the CPU model that took it."
  type        = string
  default     = "m7i.metal-24xl"

  validation {
    condition     = strcontains(var.node_type, ".metal") && !can(regex("^(a1|mac|[a-z]+[0-9]+g)", var.node_type))
    error_message = "Nodes need KVM on x86-64. Choose an Intel or AMD `.metal` type."
  }
}

variable "node_disk_gib" {
  description = "Holds the cache, and what running sandboxes have written since their last snapshots."
  type        = number
  default     = 1000
}

variable "database_class" {
  description = "The RDS instance class."
  type        = string
  default     = "db.m7g.large"
}

variable "database_password" {
  description = "Goes to RDS, and into neither the state nor a plan."
  type        = string
  sensitive   = true
  ephemeral   = true

  validation {
    condition     = can(regex("^[A-Za-z0-9]{24,128}$", var.database_password))
    error_message = "Use 24 to 128 letters and digits, as from `openssl rand -hex 24`."
  }
}

variable "database_password_version" {
  description = "Raise it to send a new password."
  type        = number
  default     = 1
}

variable "backup_days" {
  description = "How long the database's backups, and deleted or replaced objects, are kept."
  type        = number
  default     = 7

  validation {
    condition     = var.backup_days >= 1 && var.backup_days <= 35
    error_message = "RDS keeps backups for 1 to 35 days."
  }
}
