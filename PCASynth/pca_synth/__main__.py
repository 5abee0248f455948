from pca_synth.cli.main import main

main()
