# The bucket, and the roles that reach it.

resource "aws_s3_bucket" "store" {
  bucket_prefix = "${var.name}-"
}

resource "aws_s3_bucket_public_access_block" "store" {
  bucket                  = aws_s3_bucket.store.id
  block_public_acls       = true
  block_public_policy     = true
  ignore_public_acls      = true
  restrict_public_buckets = true
}

resource "aws_s3_bucket_policy" "store" {
  bucket = aws_s3_bucket_public_access_block.store.bucket
  policy = jsonencode({
    Version = "2012-10-17"
    Statement = [{
      Effect    = "Deny"
      Principal = "*"
      Action    = "s3:*"
      Resource  = [aws_s3_bucket.store.arn, "${aws_s3_bucket.store.arn}/*"]
      Condition = { Bool = { "aws:SecureTransport" = "false" } }
    }]
  })
}

# A restored database may name objects that were collected since, and a node can overwrite any object.
resource "aws_s3_bucket_versioning" "store" {
  bucket = aws_s3_bucket.store.id

  versioning_configuration {
    status = "Enabled"
  }
}

resource "aws_s3_bucket_lifecycle_configuration" "store" {
  bucket = aws_s3_bucket_versioning.store.bucket

  rule {
    id     = "old-versions"
    status = "Enabled"

    filter {}

    noncurrent_version_expiration {
      noncurrent_days = var.backup_days
    }

    expiration {
      expired_object_delete_marker = true
    }

    abort_incomplete_multipart_upload {
      days_after_initiation = 1
    }
  }
}

locals {
  prefix = "store"
  object_actions = {
    node    = ["s3:GetObject", "s3:PutObject"]
    replica = ["s3:GetObject", "s3:PutObject", "s3:DeleteObject"]
  }
}

resource "aws_iam_role" "machine" {
  for_each = local.object_actions

  name_prefix = "${var.name}-${each.key}-"
  assume_role_policy = jsonencode({
    Version   = "2012-10-17"
    Statement = [{ Effect = "Allow", Action = "sts:AssumeRole", Principal = { Service = "ec2.amazonaws.com" } }]
  })
}

resource "aws_iam_role_policy" "store" {
  for_each = local.object_actions

  name = "store"
  role = aws_iam_role.machine[each.key].id
  policy = jsonencode({
    Version = "2012-10-17"
    Statement = [
      { Effect = "Allow", Action = each.value, Resource = "${aws_s3_bucket.store.arn}/${local.prefix}/*" },
      # On the whole bucket, which holds nothing else, so that a missing object is a 404 and not a 403.
      { Effect = "Allow", Action = ["s3:ListBucket"], Resource = aws_s3_bucket.store.arn },
    ]
  })
}

resource "aws_iam_instance_profile" "machine" {
  for_each = local.object_actions

  name_prefix = "${var.name}-${each.key}-"
  role        = aws_iam_role.machine[each.key].name
}
