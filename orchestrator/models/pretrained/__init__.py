"""`model=pretrained`: one of keras-hub's encoders with a publisher's weights, and a new head."""
