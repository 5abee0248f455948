# The packaged extension carries the image's recipe inside the engine, which is where a wheel has it too.
foreach(name Dockerfile compile_bytecode.py constraints.txt)
  configure_file(${name} ${CMAKE_BINARY_DIR}/${Slicer_QTSCRIPTEDMODULES_LIB_DIR}/pca_synth/container/${name} COPYONLY)
  install(FILES ${name} DESTINATION ${Slicer_INSTALL_QTSCRIPTEDMODULES_LIB_DIR}/pca_synth/container COMPONENT RuntimeLibraries)
endforeach()
