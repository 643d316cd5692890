# PostgreSQL, with a standby in another zone.

resource "aws_db_subnet_group" "catalog" {
  name       = var.name
  subnet_ids = var.subnet_ids
}

resource "aws_db_instance" "catalog" {
  identifier     = var.name
  engine         = "postgres"
  engine_version = "18"
  instance_class = var.database_class
  multi_az       = true

  db_name = "coppice"
  # Not one that RDS manages, which it would rotate under the replicas.
  username            = "coppice"
  password_wo         = var.database_password
  password_wo_version = var.database_password_version

  storage_type          = "gp3"
  storage_encrypted     = true
  allocated_storage     = 100
  max_allocated_storage = 1000

  db_subnet_group_name   = aws_db_subnet_group.catalog.name
  vpc_security_group_ids = [aws_security_group.group["database"].id]
  publicly_accessible    = false

  backup_retention_period   = var.backup_days
  copy_tags_to_snapshot     = true
  deletion_protection       = true
  final_snapshot_identifier = "${var.name}-final"
}
