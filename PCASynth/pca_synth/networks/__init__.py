"""The V-Net and the 2.5D U-Net, and how they are sized to the data and the device."""
