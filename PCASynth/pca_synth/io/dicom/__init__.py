"""DICOM: CT and MR series, RT structure sets and segmentations."""
